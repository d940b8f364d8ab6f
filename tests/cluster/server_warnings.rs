//! The warnings that the API server sends with its responses.
