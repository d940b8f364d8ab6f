//! Writes to objects that somebody else writes all the time.
