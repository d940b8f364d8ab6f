//! Validators and mutators, as the API server calls them.
