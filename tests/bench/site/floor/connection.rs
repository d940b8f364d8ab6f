//! The least HTTP/2 that kube-apiserver accepts, on one blocking TLS connection.
//!
//! The headers of responses are not decoded, because the benchmark checks the cluster itself.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use serde_json::Value;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEADER_BYTES: usize = 9;

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;

const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;

const INITIAL_WINDOW_SIZE: u16 = 4;
/// The server may send this many bytes. That covers a whole run, so no window is ever topped up.
const WINDOW: u32 = 2_000_000_000;

/// A part of a response.
pub(crate) struct Received<'a> {
    pub(crate) stream: u32,
    pub(crate) body: &'a [u8],
    pub(crate) is_last: bool,
}

pub(crate) struct Connection {
    socket: TcpStream,
    tls: ClientConnection,
    authority: String,
    authorization: String,
    next_stream: u32,
    /// The frames that the next [`Connection::flush`] sends.
    outgoing: Vec<u8>,
    ciphertext: Vec<u8>,
    /// What has been decrypted and does not yet make a whole frame.
    incoming: Vec<u8>,
}

impl Connection {
    /// Connects to the server of a kubeconfig that the benchmark's `cluster` script wrote.
    pub(crate) fn open(kubeconfig: &Value) -> Result<Self> {
        let text = |pointer: &str| {
            let value = kubeconfig.pointer(pointer).and_then(Value::as_str);
            value.with_context(|| format!("the kubeconfig has no {pointer}"))
        };
        let authority = text("/clusters/0/cluster/server")?.trim_start_matches("https://");
        let mut roots = RootCertStore::empty();
        let trusted = text("/clusters/0/cluster/certificate-authority")?;
        for certificate in CertificateDer::pem_file_iter(trusted)? {
            roots.add(certificate?)?;
        }
        #[allow(deprecated, reason = "the other operators use this provider too")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![b"h2".to_vec()];

        let mut socket = TcpStream::connect(authority)?;
        socket.set_nodelay(true)?;
        let server = ServerName::from(socket.peer_addr()?.ip());
        let mut tls = ClientConnection::new(Arc::new(config), server)?;
        tls.set_buffer_limit(None);
        tls.complete_io(&mut socket)?;

        let mut outgoing = PREFACE.to_vec();
        let setting = [
            &INITIAL_WINDOW_SIZE.to_be_bytes()[..],
            &WINDOW.to_be_bytes(),
        ]
        .concat();
        push_frame(&mut outgoing, SETTINGS, 0, 0, &setting);
        push_frame(&mut outgoing, WINDOW_UPDATE, 0, 0, &WINDOW.to_be_bytes());
        Ok(Self {
            socket,
            tls,
            authority: authority.to_owned(),
            authorization: format!("Bearer {}", text("/users/0/user/token")?),
            next_stream: 1,
            outgoing,
            ciphertext: vec![0; 1 << 18],
            incoming: Vec::new(),
        })
    }

    /// Queues a request, and returns the id of its stream. The body must fit in a frame of 16 KiB.
    pub(crate) fn send(&mut self, method: &str, path: &str, content_type: &str, body: &str) -> u32 {
        let stream = self.next_stream;
        self.next_stream += 2;
        let mut block = Vec::with_capacity(512);
        for (name, value) in [
            (":method", method),
            (":scheme", "https"),
            (":authority", &self.authority),
            (":path", path),
            ("authorization", &self.authorization),
            ("content-type", content_type),
        ] {
            // In HPACK, a zero begins a literal header that is not indexed.
            block.push(0);
            push_string(&mut block, name);
            push_string(&mut block, value);
        }
        let outgoing = &mut self.outgoing;
        push_frame(outgoing, HEADERS, END_HEADERS, stream, &block);
        push_frame(outgoing, DATA, END_STREAM, stream, body.as_bytes());
        stream
    }

    /// Sends everything that is queued.
    pub(crate) fn flush(&mut self) -> Result<()> {
        self.tls.writer().write_all(&self.outgoing)?;
        self.outgoing.clear();
        while self.tls.wants_write() {
            self.tls.write_tls(&mut self.socket)?;
        }
        Ok(())
    }

    /// Waits until the server sends something, and passes each part of a response to `handle`.
    pub(crate) fn receive(&mut self, mut handle: impl FnMut(Received) -> Result<()>) -> Result<()> {
        self.read_and_decrypt()?;
        let mut rest = self.incoming.as_slice();
        while let Some((header, after)) = rest.split_first_chunk::<FRAME_HEADER_BYTES>() {
            let length = u32::from_be_bytes([0, header[0], header[1], header[2]]);
            let (kind, flags) = (header[3], header[4]);
            let stream = u32::from_be_bytes([header[5], header[6], header[7], header[8]]);
            let Some((payload, after)) = after.split_at_checked(length as usize) else {
                break;
            };
            rest = after;
            match kind {
                DATA | HEADERS => handle(Received {
                    stream,
                    body: if kind == DATA { payload } else { &[] },
                    is_last: flags & END_STREAM != 0,
                })?,
                SETTINGS if flags != ACK => push_frame(&mut self.outgoing, SETTINGS, ACK, 0, &[]),
                PING if flags != ACK => push_frame(&mut self.outgoing, PING, ACK, 0, payload),
                RST_STREAM | GOAWAY => bail!("the server broke off stream {stream}"),
                _ => {}
            }
        }
        let used = self.incoming.len() - rest.len();
        self.incoming.drain(..used);
        Ok(())
    }

    fn read_and_decrypt(&mut self) -> Result<()> {
        let length = self.socket.read(&mut self.ciphertext)?;
        ensure!(length > 0, "the server closed the connection");
        let mut rest = &self.ciphertext[..length];
        while !rest.is_empty() {
            self.tls.read_tls(&mut rest)?;
            let ready = self.tls.process_new_packets()?.plaintext_bytes_to_read();
            let mut plaintext = self.tls.reader().take(ready as u64);
            plaintext.read_to_end(&mut self.incoming)?;
        }
        Ok(())
    }
}

fn push_frame(output: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    output.extend(&(payload.len() as u32).to_be_bytes()[1..]);
    output.extend([kind, flags]);
    output.extend(stream.to_be_bytes());
    output.extend(payload);
}

/// Appends an HPACK string without Huffman coding. Its length is an integer with a 7-bit prefix.
fn push_string(output: &mut Vec<u8>, text: &str) {
    output.push(text.len().min(127) as u8);
    if let Some(mut rest) = text.len().checked_sub(127) {
        while rest >= 128 {
            output.push((rest % 128 + 128) as u8);
            rest /= 128;
        }
        output.push(rest as u8);
    }
    output.extend(text.as_bytes());
}
