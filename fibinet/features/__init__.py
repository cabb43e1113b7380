"""Side tables and history: building them, joining them to impressions, and serving them online."""
