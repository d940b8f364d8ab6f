//! The names of the field managers under which we write.

use std::sync::Arc;

use crate::error::{Error, ErrorKind};

/// The API server refuses a longer name for a field manager.
const MANAGER_BYTES: usize = 128;

/// Patches are recorded under a field manager of their own, whose name has this suffix.
///
/// In `managedFields` the API server tells an apply from the other verbs, but it does not tell a
/// patch from a create or an update. Our applies take over the fields that our creates and updates
/// wrote. Under one name they would take over what a patch had set too, and then remove it.
const PATCH_SUFFIX: &str = "-patch";

/// Returns the field manager for the patches of a controller that otherwise writes as `manager`.
pub(super) fn patch_manager(manager: &str) -> Arc<str> {
    let end = manager.floor_char_boundary(MANAGER_BYTES - PATCH_SUFFIX.len());
    let stem = manager.get(..end).unwrap_or(manager);
    format!("{stem}{PATCH_SUFFIX}").into()
}

/// Fails with `ErrorKind::Config` if the API server would refuse `manager` as a field manager.
pub(crate) fn check_manager(manager: &str) -> Result<(), Error> {
    // The server accepts only what Go calls printable, and that excludes all whitespace but ' '.
    let is_unprintable = |c: char| c.is_control() || (c.is_whitespace() && c != ' ');
    if manager.trim().is_empty()
        || manager.len() > MANAGER_BYTES
        || manager.contains(is_unprintable)
    {
        let error = Error::cannot(
            ErrorKind::Config,
            "write as field manager",
            format!("{manager:?}"),
            "the server would refuse it",
        );
        let remedy = format!("choose a name of 1 to {MANAGER_BYTES} bytes, all printable");
        return Err(error.remedy(remedy));
    }
    Ok(())
}
