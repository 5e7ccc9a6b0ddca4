package certfile

import (
	"bytes"
	"crypto/x509"
	"encoding/asn1"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"software.sslmate.com/src/go-pkcs12"

	"github.com/certmount/caddy-certmount/internal/status/fault"
	pki "github.com/certmount/caddy-certmount/internal/testpki"
)

// A workshop is a folder with the test's pair, in which openssl runs.
type workshop struct {
	*testing.T
	dir string
}

func newWorkshop(t *testing.T) workshop {
	w := workshop{t, t.TempDir()}
	pki.Files{"chain": leaf.ChainPEM(), "key": leaf.KeyPEM(), "root": pki.Bundle(root), "crl": root.CRL(7)}.Write(w.dir)
	return w
}

// run runs commands, and returns the file that the last one writes with -out.
func (w workshop) run(commands ...string) (out []byte) {
	w.Helper()
	for _, command := range commands {
		args := strings.Fields(command)
		cmd := exec.Command(args[0], args[1:]...)
		cmd.Dir = w.dir
		if text, err := cmd.CombinedOutput(); err != nil {
			w.Fatalf("%s: %v\n%s", command, err, text)
		}
		out = pki.Must(os.ReadFile(filepath.Join(w.dir, args[slices.Index(args, "-out")+1])))
	}
	return out
}

// remedy runs the command that a fault suggests for a file.
func (w workshop) remedy(f *fault.Fault, old []byte, answers string) []byte {
	w.Helper()
	parts := strings.Split(f.Remedy, "`")
	if len(parts) != 3 {
		w.Fatalf("no command is suggested: %s", f.Message("/m"))
	}
	pki.Files{"OLD": old}.Write(w.dir)
	return w.run(parts[1] + " " + answers)
}

func wantFault(t *testing.T, f *fault.Fault, reason fault.Reason, cause string) {
	t.Helper()
	if f == nil {
		t.Fatalf("got no fault, want %q", cause)
	}
	if f.Reason != reason || !strings.Contains(f.Cause, cause) {
		t.Fatalf("got %q, want %s with %q", f.Message("/m"), reason, cause)
	}
}

func wantChain(t *testing.T, p Parsed, chain [][]byte) {
	t.Helper()
	if p.Fault != nil {
		t.Fatal(p.Fault.Message("/m"))
	}
	if !hasChain(p, chain) {
		t.Fatalf("got a leaf and %q, want another chain, of %d", p.Pair.ExtraSubjects(), len(chain))
	}
}

// indefinite gives a DER value the indefinite length of BER.
func indefinite(der []byte) []byte {
	var value asn1.RawValue
	pki.Must(asn1.Unmarshal(der, &value))
	return slices.Concat([]byte{der[0], 0x80}, value.Bytes, []byte{0, 0})
}

func TestPKCS7(t *testing.T) {
	w := newWorkshop(t)
	der := w.run("openssl crl2pkcs7 -nocrl -certfile chain -outform DER -out out")
	for name, data := range map[string][]byte{
		"PEM": w.run("openssl crl2pkcs7 -nocrl -certfile chain -out out"), "DER": der, "BER": indefinite(der),
		"labelled CERTIFICATE": pki.PEM("CERTIFICATE", der), "BER in PEM": pki.PEM("PKCS7", indefinite(der)), "base64": []byte(toBase64(string(der))),
	} {
		t.Run(name, func(t *testing.T) { wantChain(t, parse(data, leaf.KeyPEM()), leaf.Chain()) })
	}
	for name, data := range map[string][]byte{
		"cut": der[:len(der)-9], "cut BER": indefinite(der)[:len(der)-9],
		"nested without end": slices.Concat(indefinite(der)[:13], bytes.Repeat([]byte{0x30, 0x80}, 4<<20)),
	} {
		t.Run(name, func(t *testing.T) {
			wantFault(t, parse(data, leaf.KeyPEM()).Fault, fault.Malformed, "cut short or damaged")
		})
	}
	t.Run("with a revocation list", func(t *testing.T) {
		lists, _, f := SplitCRLs(File{Data: w.run("openssl crl2pkcs7 -in crl -certfile root -out out")})
		if f != nil {
			t.Fatal(f)
		}
		if err := pki.Must(x509.ParseRevocationList(lists[0])).CheckSignatureFrom(root.Certificate); err != nil {
			t.Fatal(err)
		}
	})
}

func TestTrustedCertificate(t *testing.T) {
	for settings, want := range map[string]struct{ servers, clients bool }{
		"": {true, true},
		"-setalias mine -addtrust anyExtendedKeyUsage":        {true, true},
		"-addreject emailProtection":                          {true, true},
		"-addreject clientAuth":                               {true, false},
		"-addreject serverAuth":                               {false, true},
		"-addtrust serverAuth":                                {true, false},
		"-addtrust emailProtection":                           {false, false},
		"-addtrust serverAuth -addreject anyExtendedKeyUsage": {false, false},
	} {
		t.Run(settings, func(t *testing.T) {
			trusted := newWorkshop(t).run("openssl x509 -in root -trustout -out out " + settings)
			bundle, f := ParseBundle(File{Data: pki.Join(pki.Bundle(root), trusted, pki.Bundle(pki.NewCA("other")))})
			if f != nil {
				t.Fatal(f)
			}
			pool := x509.NewCertPool()
			for _, ca := range bundle.CAs {
				pool.AddCert(ca)
			}
			for usage, want := range map[x509.ExtKeyUsage]bool{x509.ExtKeyUsageServerAuth: want.servers, x509.ExtKeyUsageClientAuth: want.clients} {
				if _, err := root.Leaf().Verify(x509.VerifyOptions{Roots: pool, KeyUsages: []x509.ExtKeyUsage{usage}}); (err == nil) != want {
					t.Errorf("for %v: got %v, want trust to be %t", usage, err, want)
				}
			}
		})
	}
}

func TestBundleSkipsOnlyWholeCertificates(t *testing.T) {
	for name, options := range map[string]string{
		"negative serial": "-key key -set_serial -5",
		"unknown curve":   "-newkey ec -pkeyopt ec_paramgen_curve:secp256k1 -nodes -keyout k",
		"explicit curve":  "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -pkeyopt ec_param_enc:explicit -nodes -keyout k",
	} {
		t.Run(name, func(t *testing.T) {
			odd := newWorkshop(t).run("openssl req -x509 -subj /CN=odd -out out " + options)
			bundle, f := ParseBundle(File{Name: "ca.crt", Data: pki.Join(pki.Bundle(root), odd)})
			if f != nil {
				t.Fatal(f)
			}
			if len(bundle.CAs) != 1 {
				t.Errorf("got %d CAs, want 1", len(bundle.CAs))
			}
			if notes := strings.Join(bundle.Repairs, "\n"); !strings.Contains(notes, "skipped 1 of the certificates in ca.crt: block 2") {
				t.Errorf("the warnings are %q", notes)
			}
			_, f = ParseBundle(File{Data: odd})
			wantFault(t, f, fault.Malformed, "a whole certificate that Go cannot use")
		})
	}
	t.Run("damage", func(t *testing.T) {
		damaged := bytes.Replace(upper.Raw, []byte("Z\x17\x0d"), []byte("?\x17\x0d"), 1) // in its start date
		_, f := ParseBundle(File{Data: pki.Join(pki.Bundle(root), pki.PEM("CERTIFICATE", damaged))})
		wantFault(t, f, fault.Malformed, "block 2 is not a valid certificate")
	})
}

func TestPBKDF2Parameters(t *testing.T) {
	der := newWorkshop(t).run("openssl pkcs8 -topk8 -in key -passout pass:secret -outform DER -out out")
	for name, edit := range map[string]func(*pbkdf2Algorithm){
		"key length, as from Java": func(kdf *pbkdf2Algorithm) { kdf.Params.KeyLength = 32 },
		"no NULL, as from GnuTLS":  func(kdf *pbkdf2Algorithm) { kdf.Params.PRF.Parameters = asn1.RawValue{} },
	} {
		t.Run(name, func(t *testing.T) {
			var key pbes2Key
			pki.Must(asn1.Unmarshal(der, &key))
			edit(&key.Scheme.Params.KDF)
			wantChain(t, parseOne(pki.Join(leaf.ChainPEM(), pki.PEM("ENCRYPTED PRIVATE KEY", pki.Must(asn1.Marshal(key)))), "secret"), leaf.Chain())
		})
	}
}

func TestPasswordFiles(t *testing.T) {
	store := keystore(pkcs12.Modern, " sécret ")
	for name, text := range map[string]string{
		"blank lines": " sécret \r\n\r\n\n", "UTF-8 mark": "\ufeff sécret \n",
		"UTF-16LE": utf16(unicode.LittleEndian, unicode.UseBOM)(" sécret \r\n"), "UTF-16BE": utf16(unicode.BigEndian, unicode.UseBOM)(" sécret "),
	} {
		t.Run(name, func(t *testing.T) { wantChain(t, parseOne(store, text), leaf.Chain()) })
	}
}

func TestPasswordHints(t *testing.T) {
	for password, hint := range map[string]string{
		"secret \n": "the spaces at either end count", "\n": "which is empty",
		utf16(unicode.LittleEndian, unicode.IgnoreBOM)("secret"): "UTF-16 with no byte-order mark",
	} {
		t.Run(hint, func(t *testing.T) {
			if f := parseOne(keystore(pkcs12.Modern, "secret"), password).Fault; f == nil || !strings.Contains(f.Remedy, hint) {
				t.Errorf("got %+v", f)
			}
		})
	}
}

func TestJoinedTextLosesNoBlock(t *testing.T) {
	little, big := utf16(unicode.LittleEndian, unicode.UseBOM), utf16(unicode.BigEndian, unicode.UseBOM)
	first, rest := string(pki.Bundle(leaf)), string(pki.Bundle(issuer, upper))
	for name, c := range map[string]struct{ text, cause string }{
		"UTF-8 marks":          {text: "\ufeff" + first + "\ufeff" + rest},
		"a later UTF-8 mark":   {text: strings.TrimSpace(first) + "\ufeff" + rest},
		"marks in base64":      {text: "\ufeff" + toBase64(first) + "\ufeff" + toBase64(rest)},
		"UTF-16LE twice":       {text: little(first) + little(rest)},
		"UTF-16BE twice":       {text: big(first) + big(rest)},
		"a final NUL":          {text: first + rest + "\x00"},
		"a line end from echo": {text: little(first+rest) + "\n"},
		"UTF-16, then ASCII":   {little(first) + rest, "joins text of different encodings"},
		"UTF-16, then base64":  {little(first) + toBase64(rest), "joins text of different encodings"},
		"two byte orders":      {little(first) + big(rest), "joins text of different encodings"},
		"one byte between":     {little(first) + "\n" + little(rest), "joins text of different encodings"},
		"ASCII, then UTF-16":   {first + little(rest), "UTF-16 with no byte-order mark"},
		"UTF-16LE, no mark":    {little(first + rest)[2:], "UTF-16 with no byte-order mark"},
		"UTF-16BE, no mark":    {big(first + rest)[2:], "UTF-16 with no byte-order mark"},
		"base64 with no mark":  {little(toBase64(first + rest))[2:], "UTF-16 with no byte-order mark"},
	} {
		t.Run(name, func(t *testing.T) {
			p := parse([]byte(c.text), leaf.KeyPEM())
			if c.cause == "" {
				wantChain(t, p, leaf.Chain())
				return
			}
			wantFault(t, p.Fault, fault.Malformed, c.cause)
			if !strings.Contains(p.Fault.Remedy, "as UTF-8") {
				t.Errorf("the remedy is %q", p.Fault.Remedy)
			}
		})
	}
}

func TestSoundKeysAreNotCalledDamaged(t *testing.T) {
	for cause, commands := range map[string][]string{
		"an RSA-PSS key":          {"openssl genpkey -algorithm RSA-PSS -pkeyopt rsa_keygen_bits:1024 -out k"},
		"of the type 1.3.101.113": {"openssl genpkey -algorithm ed448 -out k"},
		"a key that cannot sign":  {"openssl genpkey -algorithm x25519 -out k"},
		"the curve 1.3.132.0.10":  {"openssl ecparam -name secp256k1 -genkey -out k"},
		"the curve 1.3.36.3":      {"openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:brainpoolP256r1 -out k"},
		"of the type RSA 512":     {"openssl genrsa -out k 512"},
		"a DSA key":               {"openssl dsaparam -genkey -noout -out d 1024", "openssl pkey -traditional -in d -out k"},
		"with a type of key or certificate": {
			"openssl req -x509 -newkey ed448 -nodes -subj /CN=a -keyout k -out c", "openssl pkcs12 -export -inkey k -in c -passout pass: -out p",
		},
		"lacks a key or a certificate": {"openssl pkcs12 -export -nokeys -in chain -passout pass: -out p"},
	} {
		t.Run(cause, func(t *testing.T) {
			f := parse(leaf.ChainPEM(), newWorkshop(t).run(commands...)).Fault
			wantFault(t, f, fault.Malformed, cause)
			if strings.Contains(f.Remedy, "whole copy") {
				t.Errorf("a fresh copy would not help: %s", f.Message("/m"))
			}
		})
	}
	t.Run("two keys in a keystore", func(t *testing.T) {
		twice := editParts(keystore(pkcs12.Passwordless, ""), func(parts []typed) []typed {
			var der []byte
			var bags [2][]asn1.RawValue
			for i, part := range parts {
				pki.Must(asn1.Unmarshal(part.Value.Bytes, &der))
				pki.Must(asn1.Unmarshal(der, &bags[i]))
			}
			parts[0] = dataPart(pki.Must(asn1.Marshal(append(bags[0], bags[1]...))))
			return parts
		})
		wantFault(t, parseOne(twice, "").Fault, fault.Malformed, "more than one key")
	})
	t.Run("a damaged key", func(t *testing.T) {
		der := leaf.KeyDER()
		der[bytes.Index(der, []byte("\x02\x01\x01\x04"))+2] = 9 // its version
		wantFault(t, parse(leaf.ChainPEM(), der).Fault, fault.Malformed, "damaged")
	})
}

func TestSuggestedCommandsWork(t *testing.T) {
	const (
		encrypt = "openssl pkcs8 -topk8 -provider legacy -provider default -in key -passout pass:secret -out out "
		export  = "openssl pkcs12 -export -inkey key -in chain -passout pass:secret -out out "
		answers = "-passin pass:secret -passout pass:secret"
	)
	for name, c := range map[string]struct {
		command, cause string
		edit           func([]byte) []byte
	}{
		"PBES1":                    {command: encrypt + "-v1 PBE-MD5-DES", cause: "a scheme other than"},
		"PKCS#12 PBE key":          {command: encrypt + "-v1 PBE-SHA1-3DES -outform DER", cause: "a scheme other than"},
		"scrypt":                   {command: encrypt + "-scrypt", cause: "a scheme other than"},
		"SHA-512":                  {command: encrypt + "-v2 aes256 -v2prf hmacWithSHA512", cause: "a scheme other than"},
		"Camellia":                 {command: "openssl ec -in key -camellia256 -passout pass:secret -out out", cause: "a scheme other than"},
		"costly key":               {command: encrypt + "-iter 5000001", cause: "more than 5000000 iterations"},
		"explicit curve":           {command: "openssl ec -in key -param_enc explicit -out out", cause: "explicit curve parameters"},
		"explicit curve in PKCS#8": {command: "openssl pkey -in key -ec_param_enc explicit -out out", cause: "explicit curve parameters"},
		"no MAC":                   {command: export + "-nomac", cause: "no MAC"},
		"RC4":                      {command: export + "-legacy -certpbe PBE-SHA1-RC4-128", cause: "not supported"},
		"SHA-384 MAC":              {command: export + "-macalg sha384", cause: "not supported"},
		"BER":                      {command: export, cause: "in BER", edit: indefinite},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorkshop(t)
			load := func(key []byte) Parsed {
				return ParsePair(File{Name: "crt", Data: leaf.ChainPEM()}, File{Name: "key", Data: key}, &File{Data: []byte("secret")})
			}
			old := w.run(c.command)
			if c.edit != nil {
				old = c.edit(old)
			}
			f := load(old).Fault
			if f == nil || !strings.Contains(f.Cause, c.cause) {
				t.Fatalf("got %+v, want %q", f, c.cause)
			}
			converted := w.remedy(f, old, answers)
			wantChain(t, load(converted), leaf.Chain())
			if strings.HasPrefix(c.command, export) {
				wantChain(t, parseOne(converted, ""), leaf.Chain())
			}
		})
	}
	t.Run("trust store", func(t *testing.T) {
		old := pki.Must(pkcs12.LegacyRC2.EncodeTrustStore([]*x509.Certificate{root.Certificate, upper.Certificate}, "secret"))
		_, f := ParseBundle(File{Data: old})
		wantFault(t, f, fault.Malformed, "not a Java trust store with an empty password")
		if bundle, f := ParseBundle(File{Data: newWorkshop(t).remedy(f, old, answers)}); f != nil || len(bundle.CAs) != 2 {
			t.Fatalf("got %+v and %+v, want both CAs", bundle, f)
		}
	})
}

func TestKeystoreSendsNoUnrelatedCA(t *testing.T) {
	cas := []*x509.Certificate{upper.Certificate, issuer.Certificate}
	for range MaxChain {
		cas = append(cas, pki.NewCA("trusted").Certificate)
	}
	wantChain(t, parseOne(pki.Must(pkcs12.Modern.Encode(leaf.Key, leaf.Certificate, cas, "")), ""), leaf.Chain())
}

func dataPart(bags []byte) typed {
	return typed{oidData, explicit(pki.Must(asn1.Marshal(bags)))}
}

// editParts takes a keystore with no MAC.
func editParts(der []byte, edit func([]typed) []typed) []byte {
	var (
		store pfx
		parts []typed
	)
	pki.Must(asn1.Unmarshal(der, &store))
	pki.Must(asn1.Unmarshal(store.Parts.DER, &parts))
	store.Parts.DER = pki.Must(asn1.Marshal(edit(parts)))
	return pki.Must(asn1.Marshal(store))
}

func TestHiddenIterationCountIsRefused(t *testing.T) {
	for name, c := range map[string]struct {
		store   []byte
		answers string
	}{
		"no MAC":        {leaf.HidingKeystore(1), "-nomacver -passin pass:"},
		"null password": {leaf.NullPasswordKeystore(true), "-passin pass:"},
	} {
		t.Run(name, func(t *testing.T) {
			f := parseOne(c.store, "").Fault
			wantFault(t, f, fault.TooLarge, "hides the iteration count")
			wantChain(t, parseOne(newWorkshop(t).remedy(f, c.store, c.answers), ""), leaf.Chain())
		})
	}
}

// The library must accept the probe's MAC, or it would never come to a hidden key.
func TestProbeOpensWithAnyPassword(t *testing.T) {
	for _, password := range []string{"secret", "sécret €", strings.Repeat("p", 31), strings.Repeat("long", 20)} {
		t.Run(password, func(t *testing.T) {
			parts := pki.Must(partsOf(keystore(pkcs12.Passwordless, "")))
			probe := pki.Must(behindDecoy(parts[0], encodings(password)[0]))
			if _, _, _, err := pkcs12.DecodeChain(probe, password); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestOrdinaryKeystoresOpen(t *testing.T) {
	for _, options := range []string{
		"", "-legacy", "-certpbe NONE", "-keypbe NONE", "-legacy -keypbe NONE", "-legacy -descert", "-nomaciter -noiter", "-macalg sha512",
	} {
		for _, password := range []string{"", "sécret"} {
			t.Run("openssl "+options+" pass:"+password, func(t *testing.T) {
				store := newWorkshop(t).run("openssl pkcs12 -export -inkey key -in chain -out out -passout pass:" + password + " " + options)
				wantChain(t, parseOne(store, password), leaf.Chain())
				wantFault(t, parseOne(store, "other").Fault, fault.Encrypted, "does not open")
			})
		}
	}
	for _, options := range []string{"-nomac", "-nomac -certpbe AES-256-CBC", "-nomac -legacy -descert"} {
		t.Run("openssl "+options, func(t *testing.T) {
			wantChain(t, parseOne(newWorkshop(t).run("openssl pkcs12 -export -inkey key -in chain -out out -passout pass: "+options), ""), leaf.Chain())
		})
	}
	t.Run("null password", func(t *testing.T) { wantChain(t, parseOne(leaf.NullPasswordKeystore(false), ""), leaf.Chain()) })
}

func TestCheapDerivationsDoNotQueue(t *testing.T) {
	for range cap(derivations) {
		derivations <- struct{}{}
	}
	costly := make(chan Parsed)
	go func() {
		costly <- parseOne(keystore(pkcs12.Modern.WithIterations(cheapIterations/2), "secret"), "secret")
	}()
	wantChain(t, parseOne(keystore(pkcs12.Modern, "secret"), "secret"), leaf.Chain())
	for range cap(derivations) {
		<-derivations
	}
	wantChain(t, <-costly, leaf.Chain())
}
