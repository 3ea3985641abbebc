"""A Docker chaos lab that measures any agent from the outside."""
