//! Schedules and maintenance windows.
