//! The client's half of SCRAM-SHA-256 (RFC 5802 and RFC 7677), without any I/O.

use std::num::NonZeroU32;

use aws_lc_rs::{digest, hmac, pbkdf2, rand};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use txferry_core::{Error, Result};

/// The server chooses the number of iterations, and nothing can interrupt them. These take seconds.
const MAX_ITERATIONS: u32 = 10_000_000;

/// Whether the exchange is tied to the TLS connection.
pub(super) enum Binding {
    /// The client cannot do it.
    Unsupported,
    /// The client could, and the server does not offer it.
    Unoffered,
    /// It is tied to this hash of the server's certificate.
    Certificate(Vec<u8>),
}

impl Binding {
    fn header(&self) -> &'static str {
        match self {
            Binding::Unsupported => "n,,",
            Binding::Unoffered => "y,,",
            Binding::Certificate(_) => "p=tls-server-end-point,,",
        }
    }

    fn encoded(&self) -> String {
        let mut bytes = self.header().as_bytes().to_vec();
        if let Binding::Certificate(hash) = self {
            bytes.extend_from_slice(hash);
        }
        BASE64.encode(bytes)
    }
}

/// An exchange that has yet to get the server's challenge.
pub(super) struct Scram {
    binding: Binding,
    nonce: String,
}

/// The client's proof, and what the server must answer to show that it knows the password too.
pub(super) struct Proof {
    pub message: String,
    server_key: hmac::Key,
    transcript: String,
}

impl Scram {
    pub fn new(binding: Binding) -> Result<Scram> {
        let mut random = [0; 18];
        rand::fill(&mut random).map_err(|_| failed("the system gave no random bytes"))?;
        let nonce = BASE64.encode(random);
        Ok(Scram { binding, nonce })
    }

    /// The first message. The server takes the user's name from the startup packet.
    pub fn greeting(&self) -> String {
        format!("{}n=,r={}", self.binding.header(), self.nonce)
    }

    pub fn prove(&self, password: &[u8], challenge: &[u8]) -> Result<Proof> {
        let malformed = || failed("the server's challenge is malformed");
        let challenge = str::from_utf8(challenge).map_err(|_| malformed())?;
        let mut fields = challenge.split(',');
        let mut field = |name| fields.next()?.strip_prefix(name);
        let (Some(nonce), Some(salt), Some(iterations)) = (field("r="), field("s="), field("i="))
        else {
            return Err(malformed());
        };
        if !nonce.starts_with(&self.nonce) {
            return Err(failed("the server's nonce does not continue the client's"));
        }
        let salt = BASE64.decode(salt).map_err(|_| malformed())?;
        let iterations: NonZeroU32 = iterations.parse().map_err(|_| malformed())?;
        if iterations.get() > MAX_ITERATIONS {
            let problem = format!(
                "the password is hashed with {iterations} iterations, and txferry does at most \
                 {MAX_ITERATIONS}"
            );
            return Err(failed(&problem)
                .with_help("set the role's password again, under a lower scram_iterations"));
        }

        let mut salted = [0; digest::SHA256_OUTPUT_LEN];
        let algorithm = pbkdf2::PBKDF2_HMAC_SHA256;
        pbkdf2::derive(
            algorithm,
            iterations,
            &salt,
            &prepared(password),
            &mut salted,
        );
        let client_key = hmac::sign(&key(&salted), b"Client Key");
        let stored_key = digest::digest(&digest::SHA256, client_key.as_ref());
        let answer = format!("c={},r={nonce}", self.binding.encoded());
        let transcript = format!("n=,r={},{challenge},{answer}", self.nonce);
        let signature = hmac::sign(&key(stored_key.as_ref()), transcript.as_bytes());
        let pairs = client_key.as_ref().iter().zip(signature.as_ref());
        let proof: Vec<u8> = pairs.map(|(key, signature)| key ^ signature).collect();
        Ok(Proof {
            message: format!("{answer},p={}", BASE64.encode(proof)),
            server_key: key(hmac::sign(&key(&salted), b"Server Key").as_ref()),
            transcript,
        })
    }
}

impl Proof {
    /// Checks the server's last message.
    pub fn verify(&self, verdict: &[u8]) -> Result<()> {
        let impostor = || failed("the server has not shown that it knows the password");
        let signature = verdict.strip_prefix(b"v=").ok_or_else(impostor)?;
        let signature = BASE64.decode(signature).map_err(|_| impostor())?;
        hmac::verify(&self.server_key, self.transcript.as_bytes(), &signature)
            .map_err(|_| impostor())
    }
}

/// The password after SASLprep. As in the server, one that cannot be prepared is used as it is.
fn prepared(password: &[u8]) -> Vec<u8> {
    let text = str::from_utf8(password).ok();
    match text.and_then(|text| stringprep::saslprep(text).ok()) {
        Some(text) => text.as_bytes().to_vec(),
        None => password.to_vec(),
    }
}

fn key(bytes: &[u8]) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, bytes)
}

fn failed(problem: &str) -> Error {
    Error::failed(format!("SCRAM authentication failed: {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prove(challenge: &str) -> Result<Proof> {
        let scram = Scram {
            binding: Binding::Unsupported,
            nonce: "ours".into(),
        };
        scram.prove(b"pencil", challenge.as_bytes())
    }

    #[test]
    fn a_bad_challenge_is_refused_by_name() {
        for (challenge, cause) in [
            ("r=theirs,s=c2FsdA==,i=1", "nonce"),
            ("r=ours1,s=c2FsdA==,i=0", "malformed"),
            ("r=ours1,i=1", "malformed"),
            ("r=ours1,s=c2FsdA==,i=2000000000", "2000000000 iterations"),
        ] {
            let error = prove(challenge).err().expect(challenge);
            assert!(error.to_string().contains(cause), "{challenge}: {error}");
        }
    }

    #[test]
    fn a_server_without_the_password_is_not_believed() {
        let proof = prove("r=ours1,s=c2FsdA==,i=1").unwrap();
        let forged = format!("v={}", BASE64.encode([0; 32]));
        for verdict in [&forged, "v=", "e=other-error"] {
            assert!(proof.verify(verdict.as_bytes()).is_err(), "{verdict}");
        }
    }
}
