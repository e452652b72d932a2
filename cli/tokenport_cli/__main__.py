from tokenport_cli.main import main

main(prog_name="tokenport")
