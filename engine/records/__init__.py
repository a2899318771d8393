"""Records are the typed requests, results and errors that cross folders, processes and restarts.

They are data only. A method may derive a value from a record's own fields, but what to do with a record is decided in
the folders above.
"""
