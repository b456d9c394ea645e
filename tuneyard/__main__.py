from tuneyard.cli import main

main(prog_name="tuneyard")
