"""What proposes candidates. Each back end gives a floor on the distance to the points that it left out."""
