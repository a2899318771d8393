"""What the routes of every protocol share: keys, access to the store, checks and errors."""
