"""What the SDK and the services agree on: messages, subjects, streams, errors and the state machine."""
