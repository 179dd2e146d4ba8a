"""Tables and lists to logs of events."""
