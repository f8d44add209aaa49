from effort.cli import start

start()
