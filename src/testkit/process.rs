//! Runs a program under a supervisor that kills the program when the test process ends.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Write},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

/// The shell script that supervises a program. It runs the command `"$@"`, and exits with that
/// command's status when the command ends.
///
/// The script's standard input is a pipe whose other end only this process holds. The pipe closes
/// when we drop our end or when this process dies, even from SIGKILL. The script then kills the
/// program and removes the folder that `$0` names. Each line that we write to the pipe is the name
/// of a signal, which the script sends to the program.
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

/// How many lines from the end of a program's log an error message shows.
const LOG_TAIL_LINES: usize = 8;

/// A running program that is killed when this value is dropped, or when this process dies.
#[derive(Debug)]
pub(super) struct Process {
    supervisor: Child,
    /// The file that receives the program's standard output and standard error.
    log: PathBuf,
}

impl Process {
    /// Starts `program`, with its output going to a log file in the folder `scratch`.
    ///
    /// The whole `scratch` folder is deleted if the `Process` is dropped, or this process dies,
    /// while the program is still running.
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
            // Ctrl-C signals the terminal's whole process group. The program gets a group of its
            // own, because an operator still needs its API server while it shuts down gracefully.
            .process_group(0)
            .spawn()?;
        Ok(Self { supervisor, log })
    }

    /// Sends the program a signal, such as `TERM`, and waits for the program to exit. The scratch
    /// folder is kept.
    pub(super) fn stop(mut self, signal: &str) -> io::Result<()> {
        // `wait` would close the supervisor's standard input, and the supervisor would then delete
        // the scratch folder. Taking the pipe out keeps it open until the supervisor has exited.
        let mut pipe = self.supervisor.stdin.take();
        if let Some(pipe) = &mut pipe {
            writeln!(pipe, "{signal}")?;
        }
        self.supervisor.wait()?;
        Ok(())
    }

    /// Returns the program's exit status, or `None` if the program is still running.
    pub(super) fn exit_status(&mut self) -> io::Result<Option<ExitStatus>> {
        self.supervisor.try_wait()
    }

    /// Returns the last few lines of the program's log, for use in an error message.
    pub(super) fn log_tail(&self) -> String {
        let log = std::fs::read_to_string(&self.log).unwrap_or_default();
        let mut lines: Vec<&str> = log.lines().rev().take(LOG_TAIL_LINES).collect();
        lines.reverse();
        lines.join("\n")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // `wait` first closes the supervisor's standard input, which makes the supervisor kill the
        // program and delete the scratch folder.
        _ = self.supervisor.wait();
    }
}
