"""The command line. Each command has one module, which parses its flags, calls the layers below and prints."""
