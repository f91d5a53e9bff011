"""Chapter 5: remove an attribute's effect."""
