"""The parts that a dataset class is made of."""
