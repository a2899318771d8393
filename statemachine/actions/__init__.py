"""The actions of the table's rows, which change the data and emit effects.

An action takes the data and the event, and never decides whether it should run: the table has done that.
"""
