from matmill._cli import main

main()
