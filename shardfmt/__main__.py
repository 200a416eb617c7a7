from shardfmt.cli import main

main()
