"""Arrays, their copies and conversions, and their exchange with other libraries."""
