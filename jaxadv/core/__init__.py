"""The shared data types: models, threat models, goals and the attack protocol. No I/O."""
