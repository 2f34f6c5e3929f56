"""Starting or joining Ray, and finding out what hardware there is."""
