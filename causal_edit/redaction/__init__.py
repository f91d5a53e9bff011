"""Finding the words that name or describe a person, and putting one stand-in in their place."""
