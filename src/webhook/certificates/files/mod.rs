//! Serves the `tls.crt` and `tls.key` that somebody else keeps in a folder.
//!
//! The kubelet updates a mounted Secret by swapping a symbolic link, and other writers overwrite
//! the files in place. Comparing the contents sees both, on every kind of file system.

#[cfg(all(test, feature = "testkit"))]
mod tests;

use std::{
    convert::Infallible,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::{task::spawn_blocking, time::sleep};

use super::{Certificates, State, clock, credential::Leaf};
use crate::{
    error::{Error, ErrorKind},
    webhook::WebhookService,
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The size limit of each file, which is that of a whole Secret.
const MAX_BYTES: u64 = 1 << 20;

pub(super) async fn follow(
    certificates: &Certificates,
    service: &WebhookService,
    path: &Path,
) -> Infallible {
    let mut folder = Folder::new(path);
    loop {
        let mut reader = folder.clone();
        let poll = spawn_blocking(move || (reader.poll(SystemTime::now()), reader));
        // The task fails only if the runtime is shutting down.
        if let Ok((state, reader)) = poll.await {
            folder = reader;
            certificates.publish(service, state);
        }
        sleep(POLL_INTERVAL).await;
    }
}

#[derive(Clone)]
struct Folder {
    path: PathBuf,
    /// The last contents of the two files that made a pair, and that pair.
    parsed: Option<([Vec<u8>; 2], Leaf)>,
    served: Option<Leaf>,
}

impl Folder {
    fn new(path: &Path) -> Self {
        Self {
            path: path.into(),
            parsed: None,
            served: None,
        }
    }

    /// Reads the files, and returns the replica's state. This blocks.
    fn poll(&mut self, now: SystemTime) -> State {
        // A swap between the reads of the two files gives a mismatch, which a second try does not.
        let loaded = self.load().or_else(|_| self.load());
        let is_valid = |leaf: &Leaf| leaf.validity.contains(&now);
        let problem = match loaded {
            Ok(leaf) => {
                let problem = if is_valid(&leaf) {
                    None
                } else if now < leaf.validity.start {
                    let start = clock::display(leaf.validity.start);
                    Some(format!("tls.crt is not valid until {start}"))
                } else {
                    let end = clock::display(leaf.validity.end);
                    Some(format!("tls.crt expired at {end}"))
                };
                if problem.is_none() || !self.served.as_ref().is_some_and(is_valid) {
                    self.served = Some(leaf);
                }
                problem
            }
            Err(problem) => Some(problem),
        };
        let failure = problem.map(|cause| {
            let operation = "use the certificate in";
            let error = Error::cannot(ErrorKind::Config, operation, self.path.display(), cause);
            Arc::new(error.remedy("check whatever issues and mounts it, such as cert-manager"))
        });
        State {
            leaf: self.served.clone(),
            is_ready: self.served.as_ref().is_some_and(is_valid),
            failures: Vec::from_iter(failure),
        }
    }

    fn load(&mut self) -> Result<Leaf, String> {
        let read = |name| read(&self.path.join(name)).map_err(|error| format!("{name}: {error}"));
        let contents = [read("tls.crt")?, read("tls.key")?];
        if let Some((known, leaf)) = &self.parsed
            && *known == contents
        {
            return Ok(leaf.clone());
        }
        let [chain, key] = &contents;
        let leaf = Leaf::parse(chain, key)?;
        self.parsed = Some((contents, leaf.clone()));
        Ok(leaf)
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a named pipe would block for ever.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut bytes = Vec::new();
    let mut file = File::open(path)?.take(MAX_BYTES + 1);
    if file.read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other("it is over the limit of 1 MiB"));
    }
    Ok(bytes)
}
