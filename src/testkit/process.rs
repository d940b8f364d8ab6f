use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Write},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

/// Runs `"$@"`, and exits with its status when it does. Standard input is a pipe that only we hold, so it closes when
/// we drop it or die, by SIGKILL too. The program is then killed, and the folder `$0` removed. A line on
/// the pipe is a signal for the program.
const SUPERVISOR: &str = r#"
exec 3<&0
"$@" </dev/null 3<&- &
program=$!
trap 'kill -9 "$program"; wait "$program"; rm -rf "$0"; exit 0' USR1
{ while read -r signal <&3; do kill -s "$signal" "$program"; done; kill -USR1 $$; } &
lifeline=$!
wait "$program"
status=$?
kill "$lifeline"
wait "$lifeline"
exit "$status"
"#;

/// A program that cannot outlive this process.
#[derive(Debug)]
pub(super) struct Process {
    supervisor: Child,
    log: PathBuf,
}

impl Process {
    /// Logs to a file in `scratch`, a folder that goes when the process is dropped or we are killed.
    pub(super) fn spawn(
        program: &Path,
        args: impl IntoIterator<Item: AsRef<OsStr>>,
        scratch: &Path,
    ) -> io::Result<Self> {
        let log = scratch
            .join(program.file_name().unwrap_or_default())
            .with_extension("log");
        let output = File::create(&log)?;
        let supervisor = Command::new("sh")
            .args(["-c", SUPERVISOR])
            .args([scratch, program])
            .args(args)
            .stdin(Stdio::piped())
            .stdout(output.try_clone()?)
            .stderr(output)
            // Ctrl-C goes to the whole group, and an operator still needs its server while it drains.
            .process_group(0)
            .spawn()?;
        Ok(Self { supervisor, log })
    }

    /// Ends the program with `signal`, and leaves the folder.
    pub(super) fn end(mut self, signal: &str) -> io::Result<()> {
        let mut lifeline = self.supervisor.stdin.take();
        lifeline
            .iter_mut()
            .try_for_each(|lifeline| writeln!(lifeline, "{signal}"))?;
        self.supervisor.wait().map(drop)
    }

    pub(super) fn exit_status(&mut self) -> io::Result<Option<ExitStatus>> {
        self.supervisor.try_wait()
    }

    /// The end of its log, for an error message.
    pub(super) fn last_words(&self) -> String {
        let log = std::fs::read_to_string(&self.log).unwrap_or_default();
        let mut lines: Vec<&str> = log.lines().rev().take(8).collect();
        lines.reverse();
        lines.join("\n")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // `wait` closes standard input first.
        _ = self.supervisor.wait();
    }
}
