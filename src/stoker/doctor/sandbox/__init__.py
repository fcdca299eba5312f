"""Running a user's script so that it changes nothing and leaves nothing behind."""
