"""Face tracking and head model fitting: estimates the performer's head in each frame of a plate."""
