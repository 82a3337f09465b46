"""What a photo's target is: one label, several labels, or numbers."""

from typing import Any


class Task:
    name = ""

    def description(self) -> dict[str, Any]:
        return {}


class Classification(Task):
    name = "classification"


def described_task(description: dict[str, Any]) -> Task:
    return Classification()
