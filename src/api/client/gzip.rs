//! Asks for compressed lists, and decompresses them as they arrive.

use std::{
    env,
    io::Write,
    mem,
    net::IpAddr,
    pin::Pin,
    task::{self, Poll, ready},
};

use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use http::{HeaderName, HeaderValue, header};
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use kube::Config;
use tower::BoxError;

use super::Response;
use crate::error::{Error, ErrorKind, Result};

/// The environment variable that turns compression on or off, whatever the configuration says.
const VARIABLE: &str = "LAPSTRAKE_COMPRESSION";

/// Returns `true` if a client for `config` should ask for compressed lists. Fails with
/// [`ErrorKind::Config`] if [`VARIABLE`] has an unknown value.
pub(super) fn is_wanted(config: &Config) -> Result<bool, Error> {
    let setting = env::var_os(VARIABLE).unwrap_or_default();
    decide(config, &setting.to_string_lossy())
}

fn decide(config: &Config, setting: &str) -> Result<bool, Error> {
    match setting.trim().to_ascii_lowercase().as_str() {
        "true" | "on" | "yes" | "1" => Ok(true),
        "false" | "off" | "no" | "0" => Ok(false),
        "" | "auto" => {
            let is_requested = config.headers.iter().any(is_request_for_gzip);
            Ok(!config.disable_compression && (is_requested || !is_on_loopback(config)))
        }
        _ => {
            let cause = format!("{setting:?} is not a value that it can have");
            Err(Error::cannot(ErrorKind::Config, "use", VARIABLE, cause)
                .remedy("give true, false or auto"))
        }
    }
}

/// Returns `true` for the entry of `Config::headers` by which a program turns compression on.
pub(super) fn is_request_for_gzip((name, value): &(HeaderName, HeaderValue)) -> bool {
    name == header::ACCEPT_ENCODING && value == "gzip"
}

/// Returns `true` if the server is on this machine, where compression would only cost CPU time.
fn is_on_loopback(config: &Config) -> bool {
    let host = config.cluster_url.host().unwrap_or_default();
    let is_loopback = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback(),
        Err(_) => host.eq_ignore_ascii_case("localhost"),
    };
    // Behind a proxy, a loopback address means the proxy's machine.
    is_loopback && config.proxy_url.is_none()
}

/// Asks for a compressed response. Returns `false`, and changes nothing, if the caller has chosen
/// an encoding and so decodes the response itself.
pub(super) fn ask<B>(request: &mut http::Request<B>) -> bool {
    let header::Entry::Vacant(entry) = request.headers_mut().entry(header::ACCEPT_ENCODING) else {
        return false;
    };
    entry.insert(HeaderValue::from_static("gzip"));
    true
}

/// Returns `response` with its body decompressed, if the server has compressed it.
pub(super) fn decompress(mut response: Response) -> Response {
    let headers = response.headers_mut();
    let encoding = headers.get(header::CONTENT_ENCODING);
    if !encoding.is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"gzip")) {
        return response;
    }
    headers.remove(header::CONTENT_ENCODING);
    headers.remove(header::CONTENT_LENGTH);
    response.map(|body| Decompressed::new(body).boxed_unsync())
}

/// A body that decompresses another. It decodes only as much as is read, so a small frame that
/// expands a thousandfold never has to fit in memory.
struct Decompressed<B> {
    /// The compressed body, or `None` once it has ended.
    compressed: Option<B>,
    /// The rest of the latest compressed frame.
    input: Bytes,
    decoder: MultiGzDecoder<Vec<u8>>,
}

impl<B> Decompressed<B> {
    fn new(compressed: B) -> Self {
        Self {
            compressed: Some(compressed),
            input: Bytes::new(),
            decoder: MultiGzDecoder::new(Vec::new()),
        }
    }
}

impl<B: Body<Data = Bytes, Error = BoxError> + Unpin> Body for Decompressed<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        task: &mut task::Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let this = self.get_mut();
        while this.decoder.get_ref().is_empty() {
            if !this.input.is_empty() {
                // One `write` takes only as much input as fills the decoder's buffer of 32 KiB.
                let taken = this.decoder.write(&this.input)?;
                this.input.advance(taken);
                continue;
            }
            let Some(compressed) = &mut this.compressed else {
                return Poll::Ready(None);
            };
            match ready!(Pin::new(compressed).poll_frame(task)) {
                Some(frame) => this.input = frame?.into_data().unwrap_or_default(),
                None => {
                    this.compressed = None;
                    // This verifies the checksum, so a body that was cut short is an error.
                    this.decoder.try_finish()?;
                }
            }
        }
        let output = mem::take(this.decoder.get_mut());
        Poll::Ready(Some(Ok(Frame::data(output.into()))))
    }
}

#[cfg(test)]
mod tests {
    use flate2::{Compression, write::GzEncoder};
    use http_body_util::StreamBody;

    use super::*;

    fn compress(text: &[u8]) -> Vec<u8> {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(text).unwrap();
        encoder.finish().unwrap()
    }

    /// Decompresses `bytes`, which arrive in frames of `size`, and returns the decompressed frames.
    async fn frames(bytes: &[u8], size: usize) -> Result<Vec<Bytes>> {
        let parts = bytes.chunks(size).map(Bytes::copy_from_slice);
        let parts = futures::stream::iter(parts.map(|part| Ok(Frame::data(part))));
        let mut body = Decompressed::new(StreamBody::new(parts));
        let mut frames = Vec::new();
        while let Some(frame) = body.frame().await {
            frames.push(frame?.into_data().unwrap());
        }
        Ok(frames)
    }

    #[tokio::test]
    async fn a_body_is_decompressed_in_small_frames_however_it_arrives() {
        let text = b"0123456789".repeat(200_000);
        let compressed = compress(&text);
        for size in [1, 1000, usize::MAX] {
            let frames = frames(&compressed, size).await.unwrap();
            assert!(frames.iter().all(|frame| frame.len() <= 128 << 10));
            assert!(frames.concat() == text);
        }
    }

    #[tokio::test]
    async fn a_body_that_is_cut_short_or_damaged_is_an_error() {
        let mut compressed = compress(b"a short list");
        for length in 0..compressed.len() {
            assert!(frames(&compressed[..length], 7).await.is_err(), "{length}");
        }
        compressed[14] ^= 1;
        assert!(frames(&compressed, 7).await.is_err());
    }

    #[test]
    fn the_variable_overrides_the_kubeconfig_which_overrides_the_address() {
        for (url, is_disabled, setting, expected) in [
            ("https://10.96.0.1", false, "", true),
            ("https://cluster.example.com", false, "auto", true),
            ("https://10.96.0.1", true, "", false),
            ("https://10.96.0.1", false, "false", false),
            ("https://127.0.0.2:6443", false, "", false),
            ("https://[::1]:6443", false, "", false),
            ("http://localhost:8001", false, "", false),
            ("http://localhost:8001", true, "True", true),
        ] {
            let mut config = Config::new(url.parse().unwrap());
            config.disable_compression = is_disabled;
            assert_eq!(decide(&config, setting).unwrap(), expected, "{url}");
            assert!(decide(&config, "fast").is_err());
        }
    }
}
