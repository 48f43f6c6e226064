"""Running unchanged training code in a wider number format."""
