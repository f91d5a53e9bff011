"""Chapter 4: image-text models that prefer a description to a caption."""
