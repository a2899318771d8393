"""This folder tracks what each user has and may take: sessions, allowances, disk quota and pruning."""
