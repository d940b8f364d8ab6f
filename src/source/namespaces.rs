//! The set of namespaces that a controller watches, which can change while the controller runs.

use std::collections::BTreeSet;

use tokio::sync::watch;

use crate::{
    error::{Error, ErrorKind},
    object::{LabelSelector, is_dns_label},
};

/// The namespaces that a controller watches. Any list of names converts into this type.
///
/// Clones share one set. Keep a clone to change the namespaces while the controller runs:
///
/// ```
/// let namespaces = lapstrake::Namespaces::from(["team-a"]);
/// // ... give `namespaces.clone()` to `Controller::namespaces` ...
/// namespaces.set(["team-a", "team-b"])?;
/// namespaces.set(lapstrake::Namespaces::all())?;
/// # Ok::<_, lapstrake::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Namespaces(watch::Sender<NamespaceChoice>);

/// The current value of a [`Namespaces`].
#[derive(Clone, Debug)]
pub(crate) enum NamespaceChoice {
    /// Every namespace.
    All,
    /// The namespaces with these names.
    Only(BTreeSet<String>),
    /// The namespaces whose labels match this selector.
    Labelled(LabelSelector),
}

impl Namespaces {
    /// Selects every namespace. The controller then runs one cluster-wide watch for each kind.
    pub fn all() -> Self {
        Self(watch::Sender::new(NamespaceChoice::All))
    }

    /// Selects the namespaces whose labels match `selector`, and follows them as they come and go.
    ///
    /// The operator needs RBAC permission to list and watch namespaces.
    pub fn labelled(selector: LabelSelector) -> Self {
        Self(watch::Sender::new(NamespaceChoice::Labelled(selector)))
    }

    /// Changes the namespaces of every controller that was given a clone of this value.
    ///
    /// # Errors
    ///
    /// Returns [`ErrorKind::Config`], and changes nothing, if a name is not valid for a namespace.
    pub fn set(&self, namespaces: impl Into<Self>) -> Result<(), Error> {
        let namespaces = namespaces.into();
        namespaces.check_names()?;
        self.0.send_replace(namespaces.choice());
        Ok(())
    }

    pub(crate) fn choice(&self) -> NamespaceChoice {
        self.0.borrow().clone()
    }

    /// Returns a receiver that is notified of each later call to [`set`](Self::set).
    pub(super) fn subscribe(&self) -> watch::Receiver<NamespaceChoice> {
        self.0.subscribe()
    }

    /// Returns [`ErrorKind::Config`] if a name is invalid, or if the set is empty and no clone
    /// exists through which namespaces could be added later.
    pub(crate) fn check(&self) -> Result<(), Error> {
        let is_empty =
            matches!(&*self.0.borrow(), NamespaceChoice::Only(names) if names.is_empty());
        if is_empty && self.0.sender_count() == 1 {
            let cause = "the set of namespaces is empty";
            let error = Error::cannot(ErrorKind::Config, "watch", "anything", cause);
            return Err(error.remedy("name one, or give no set to watch them all"));
        }
        self.check_names()
    }

    fn check_names(&self) -> Result<(), Error> {
        let NamespaceChoice::Only(names) = &*self.0.borrow() else {
            return Ok(());
        };
        let Some(invalid) = names.iter().find(|name| !is_dns_label(name)) else {
            return Ok(());
        };
        let error = Error::cannot(
            ErrorKind::Config,
            "watch namespace",
            format!("{invalid:?}"),
            "none can have that name",
        );
        Err(error.remedy("use up to 63 lower-case letters, digits and inner hyphens"))
    }
}

impl<I: IntoIterator<Item: Into<String>>> From<I> for Namespaces {
    fn from(names: I) -> Self {
        let names = names.into_iter().map(Into::into).collect();
        Self(watch::Sender::new(NamespaceChoice::Only(names)))
    }
}
