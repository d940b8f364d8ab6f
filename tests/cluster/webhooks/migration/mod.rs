//! The migration of stored objects.
