//! An API server that refuses requests with 429 Too Many Requests.
