//go:build !unix

package cli

func isOnlyForRoot(string) bool { return false }
