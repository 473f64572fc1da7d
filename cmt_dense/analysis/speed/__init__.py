"""Times CMT beside its peers."""
