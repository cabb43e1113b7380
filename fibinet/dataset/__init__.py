"""From joined impressions to the arrays that models train on."""
