"""What all ops share: their record, the form of their rules, and sharding in types."""
