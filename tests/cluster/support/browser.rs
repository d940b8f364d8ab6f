//! A headless Chromium with one tab, driven over the DevTools protocol on a pair of pipes.

use std::{os::unix::fs::MetadataExt, process::Stdio};

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, ChildStdout, Command},
};

use super::*;

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --no-proxy-server \
    --disable-background-networking --disable-component-update --disable-sync --lang=en-US \
    --remote-debugging-pipe";

pub(crate) struct Browser {
    pipes: tokio::sync::Mutex<(ChildStdin, BufReader<ChildStdout>)>,
    session: Value,
    calls: AtomicUsize,
    _process: Child,
    _profile: tempfile::TempDir,
}

impl Browser {
    pub(crate) async fn open(url: &str) -> Self {
        let profile = tempfile::tempdir().unwrap();
        // Chromium reads its commands from descriptor 3, and answers on descriptor 4.
        let script = r#"exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#;
        let mut command = Command::new("sh");
        command.args(["-c", script, "sh"]);
        command.args(FLAGS.split_whitespace());
        command.arg(format!("--user-data-dir={}", profile.path().display()));
        // Chromium's sandbox does not work for root.
        if profile.path().metadata().unwrap().uid() == 0 {
            command.arg("--no-sandbox");
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = command.kill_on_drop(true).spawn().unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap());
        let mut browser = Self {
            pipes: (process.stdin.take().unwrap(), answers).into(),
            session: Value::Null,
            calls: 0.into(),
            _process: process,
            _profile: profile,
        };
        let blank = json!({"url": "about:blank"});
        let tab = browser.call("Target.createTarget", blank).await;
        let attach = json!({"targetId": tab["targetId"], "flatten": true});
        browser.session = browser.call("Target.attachToTarget", attach).await["sessionId"].take();
        browser.resize(1200, 500).await;
        browser.call("Page.navigate", json!({"url": url})).await;
        browser.until("document.querySelector('section')").await;
        browser
    }

    /// Calls a method of the protocol, and returns its result, which is null if the call failed.
    pub(crate) async fn call(&self, method: &str, params: Value) -> Value {
        let id = self.calls.fetch_add(1, SeqCst);
        let mut request = json!({"id": id, "method": method, "params": params});
        if !self.session.is_null() {
            request["sessionId"] = self.session.clone();
        }
        let (commands, answers) = &mut *self.pipes.lock().await;
        let exchange = async {
            let request = format!("{request}\0");
            commands.write_all(request.as_bytes()).await.unwrap();
            loop {
                let mut message = Vec::new();
                answers.read_until(0, &mut message).await.unwrap();
                message.pop().expect("install Chromium");
                let mut message: Value = serde_json::from_slice(&message).unwrap();
                if message["id"] == id {
                    return message["result"].take();
                }
            }
        };
        let limit = Duration::from_secs(120);
        tokio::time::timeout(limit, exchange).await.unwrap()
    }

    async fn try_run(&self, script: &str) -> Result<Value, String> {
        let params = json!({"expression": script, "returnByValue": true, "awaitPromise": true});
        let mut answer = self.call("Runtime.evaluate", params).await;
        if answer.is_null() || answer.get("exceptionDetails").is_some() {
            return Err(format!("{script}: {answer}"));
        }
        Ok(answer["result"]["value"].take())
    }

    /// Runs `script` in the page, and returns its value.
    pub(crate) async fn run(&self, script: &str) -> Value {
        self.try_run(script).await.unwrap()
    }

    /// Waits until `condition` is truthy in the page.
    pub(crate) async fn until(&self, condition: &str) {
        let script = format!("({condition}) ? null : document.body.innerText");
        let check = || async {
            match self.try_run(&script).await? {
                Value::Null => Ok(()),
                text => Err(text.to_string()),
            }
        };
        eventually(condition, check).await.unwrap();
    }

    /// Waits until the visible element that `selector` finds has `text`.
    pub(crate) async fn until_text(&self, selector: &str, text: &str) {
        let element = format!("document.querySelector({selector:?})");
        let condition = format!("!{element}.hidden && {element}.innerText.includes({text:?})");
        self.until(&condition).await;
    }

    /// Clicks the link that ends with `text`, once there is one.
    pub(crate) async fn follow(&self, text: &str) {
        let link = format!("[...document.links].find((a) => a.textContent.endsWith({text:?}))");
        self.until(&format!("({link}.click(), true)")).await;
    }

    pub(crate) async fn resize(&self, width: u32, height: u32) {
        let size =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", size).await;
    }
}

/// Returns the inspector's document at `url`, once it is drawn.
pub(crate) async fn browse(url: &str) -> String {
    let browser = Browser::open(url).await;
    let document = browser.run("document.documentElement.outerHTML").await;
    document.as_str().unwrap().into()
}
