"""Methods that give each site, edge or feature a score."""
