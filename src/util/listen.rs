//! Opens the listening sockets of the operator's servers.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
};

use socket2::{Domain, Socket, Type};

/// How many connections may wait to be accepted.
const BACKLOG: i32 = 1024;

/// Listens on `address` without blocking. Returns the listener, and `address` with the real port.
///
/// As in Go programs, `0.0.0.0` and `[::]` both stand for every interface in both IP families. The
/// kubelet and the API server connect to whichever family is the cluster's first.
pub(crate) fn listen(mut address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = bind(address)?;
    socket.listen(BACKLOG)?;
    socket.set_nonblocking(true)?;
    let listener = TcpListener::from(socket);
    address.set_port(listener.local_addr()?.port());
    Ok((listener, address))
}

fn bind(address: SocketAddr) -> io::Result<Socket> {
    if !address.ip().is_unspecified() {
        return bind_exactly(address);
    }
    match bind_exactly((Ipv6Addr::UNSPECIFIED, address.port()).into()) {
        // The node may have no IPv6 at all.
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
            bind_exactly((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        result => result,
    }
}

fn bind_exactly(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // A restarted container can then bind the port while its old connections are in `TIME_WAIT`.
    #[cfg(unix)]
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;

    use super::*;

    /// The sockets are bound and never listen, so that the test opens no port to the network.
    #[test]
    fn either_wildcard_takes_both_families_where_the_machine_has_both() {
        let has_ipv6 = Socket::new(Domain::IPV6, Type::STREAM, None).is_ok();
        for address in ["0.0.0.0:0", "[::]:0"] {
            let socket = bind(address.parse().unwrap()).unwrap();
            let bound = socket.local_addr().unwrap().as_socket().unwrap();
            assert!(bound.ip().is_unspecified());
            assert_eq!(bound.is_ipv6(), has_ipv6);
            assert_eq!(socket.only_v6().ok(), has_ipv6.then_some(false));
        }
    }

    #[test]
    fn any_other_address_is_bound_as_it_is_and_only_once() {
        let (listener, address) = listen("127.0.0.1:0".parse().unwrap()).unwrap();
        assert_eq!(listener.local_addr().unwrap(), address);
        TcpStream::connect(address).unwrap();
        let error = listen(address).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::AddrInUse);
    }
}
