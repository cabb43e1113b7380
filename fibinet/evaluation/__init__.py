"""The leaderboard, the blend and the report on them."""
