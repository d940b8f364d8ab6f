use std::collections::BTreeSet;

use tokio::sync::watch;

use crate::{
    error::{Error, ErrorKind},
    object::{LabelSelector, is_dns_label},
};

/// The namespaces that a controller watches. Any list of names converts into it.
///
/// Keep a clone to change them while the controller runs:
///
/// ```
/// let namespaces = lapstrake::Namespaces::from(["team-a"]);
/// // ... give `namespaces.clone()` to `Controller::namespaces` ...
/// namespaces.set(["team-a", "team-b"])?;
/// namespaces.set(lapstrake::Namespaces::all())?;
/// # Ok::<_, lapstrake::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Namespaces(pub(super) watch::Sender<Choice>);

#[derive(Clone, Debug)]
pub(crate) enum Choice {
    All,
    Only(BTreeSet<String>),
    Labelled(LabelSelector),
}

impl Namespaces {
    /// Every namespace, with one watch for each kind.
    pub fn all() -> Self {
        Self(watch::Sender::new(Choice::All))
    }

    /// The namespaces that `selector` selects, as they come and go. It takes the right to list and watch them.
    pub fn labelled(selector: LabelSelector) -> Self {
        Self(watch::Sender::new(Choice::Labelled(selector)))
    }

    /// Changes the namespaces of every controller that was given a clone of this.
    pub fn set(&self, namespaces: impl Into<Self>) -> Result<(), Error> {
        let namespaces = namespaces.into();
        namespaces.check_names()?;
        let choice = namespaces.0.borrow().clone();
        self.0.send_replace(choice);
        Ok(())
    }

    pub(crate) fn choice(&self) -> Choice {
        self.0.borrow().clone()
    }

    /// Refuses bad names, and an empty set that nobody could add to.
    pub(crate) fn check(&self) -> Result<(), Error> {
        if matches!(&*self.0.borrow(), Choice::Only(names) if names.is_empty())
            && self.0.sender_count() == 1
        {
            return Err(Error::cannot(
                ErrorKind::Config,
                "watch",
                "anything",
                "the set of namespaces is empty",
            )
            .remedy("name one, or give no set to watch them all"));
        }
        self.check_names()
    }

    fn check_names(&self) -> Result<(), Error> {
        let Choice::Only(names) = &*self.0.borrow() else {
            return Ok(());
        };
        names
            .iter()
            .find(|name| !is_dns_label(name))
            .map_or(Ok(()), |name| {
                Err(Error::cannot(
                    ErrorKind::Config,
                    "watch namespace",
                    format!("{name:?}"),
                    "none can have that name",
                )
                .remedy("use up to 63 lower-case letters, digits and inner hyphens"))
            })
    }
}

impl<I: IntoIterator<Item: Into<String>>> From<I> for Namespaces {
    fn from(names: I) -> Self {
        Self(watch::Sender::new(Choice::Only(
            names.into_iter().map(Into::into).collect(),
        )))
    }
}
