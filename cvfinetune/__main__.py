from cvfinetune.cli import main

main()
