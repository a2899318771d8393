"""What each user has and may take: sessions, allowances, disk quota and pruning."""
