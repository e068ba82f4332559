"""The `farebox` command. Python imports from this and its sibling packages are private."""
