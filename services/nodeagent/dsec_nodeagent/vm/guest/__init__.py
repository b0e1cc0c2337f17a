"""The agent that runs in a guest. It is a keeper of one sandbox, which takes its orders from a serial port."""
