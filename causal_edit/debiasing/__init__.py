"""Chapter 5: `debias`. Read api, job, selection, one of methods/, equal or balanced, and losses, in that order."""
