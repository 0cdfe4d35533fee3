"""The public functions. Each checks its arguments, settles its options and picks a back end."""
