"""What each kind of model takes in and puts out."""
